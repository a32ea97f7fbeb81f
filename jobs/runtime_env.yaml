# What `ray job submit` sends to a cluster that has msdf's dependencies but not msdf. From the top of the checkout:
#   ray job submit --runtime-env jobs/runtime_env.yaml -- python -m msdf tune jobs/demo.yaml
working_dir: .  # where the command is typed, not where this file is

# Ray also leaves out what .gitignore names.
excludes: [.git/, .venv/, __pycache__/, ".*_cache/", .hypothesis/, /runs/, /dist/, /mlruns/, /tests/, /docs/, .env, "*.pem"]

env_vars:
  PYTHONPATH: platform
  RAY_JOB_STOP_WAIT_TIME_S: "60"  # from the SIGTERM of `ray job stop` to SIGKILL; Ray's own 3 s cuts a clean stop short
  HF_HUB_DISABLE_TELEMETRY: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: ""

# One study on Kubernetes, for KubeRay 1.6 or later: a CPU head, and GPU workers from zero.
# Checked offline and never launched. docs/cluster.md has the steps.
#
# Replace the two FILL_IN values below. `msdf cluster check kuberay.yaml` lists those that are left.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: msdf
spec:
  # `out` is on the head's volume, so the same command on a new cluster goes on with the study.
  entrypoint: python -m msdf tune jobs/demo.yaml out=/msdf/runs/demo resources.gpus_per_worker=1
  backoffLimit: 2  # new clusters to try after a failure, such as a lost head
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "60"
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay keeps the token in a Secret
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 600  # a pod looks idle while a trainer is starting or being replaced
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {}
      template:
        spec:
          securityContext: {fsGroup: 1000}  # lets the image's user write to the volume
          containers:
            - name: ray-head
              image: &image FILL_IN_IMAGE  # built from the Dockerfile
              env:
                - {name: HF_HOME, value: /msdf/huggingface}
                # Without a server, MLflow's store is a file in `out`.
                # - {name: MLFLOW_TRACKING_URI, value: "http://mlflow.mlflow.svc.cluster.local:5000"}
              resources:
                requests: {cpu: 4, memory: 16Gi}
                limits: {cpu: 4, memory: 16Gi}
              volumeMounts:
                - {name: studies, mountPath: /msdf}
          volumes:
            - name: studies
              # Made apart from this file, so that deleting the RayJob keeps the studies.
              persistentVolumeClaim: {claimName: FILL_IN_VOLUME_CLAIM}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:  # leaves a node of 4 CPUs and 16 GiB room for its own services
                  requests: {cpu: 3, memory: 12Gi, nvidia.com/gpu: 1}
                  limits: {cpu: 3, memory: 12Gi, nvidia.com/gpu: 1}

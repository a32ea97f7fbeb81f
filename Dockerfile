# The image for kuberay.yaml. torch's wheels bring CUDA with them, so the nodes need only NVIDIA's driver.
FROM python:3.11

WORKDIR /app
COPY pyproject.toml constraints.txt ./
RUN pip install --no-cache-dir uv==0.13.8 \
 && uv pip install --system --no-cache --compile-bytecode --requirement pyproject.toml --extra s3 \
      --constraint constraints.txt

COPY platform platform
COPY search_spaces search_spaces
COPY jobs jobs

RUN useradd --create-home --uid 1000 msdf
USER 1000
# GKE mounts the driver's libraries there, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PYTHONPATH=/app/platform NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""

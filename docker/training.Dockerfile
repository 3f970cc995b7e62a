# Training, on one machine or as a worker of kubernetes/training.yaml. From the repository root:
#   docker build -f docker/training.Dockerfile -t deepfm-training:1 .
FROM python:3.14-slim

COPY pyproject.toml README.md LICENSE /src/
COPY pipeline /src/pipeline
COPY serving /src/serving
RUN pip install --no-cache-dir /src && install -d -o 65534 -g 65534 /workspace

USER 65534:65534
ENV HOME=/tmp
WORKDIR /workspace
ENTRYPOINT ["python", "-m", "pipeline.train_export"]

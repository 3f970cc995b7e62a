# TensorFlow Serving with one model version built in. From the repository root:
#   docker build -f docker/serving.Dockerfile --build-arg VERSION=1 -t deepfm-serving:1 .
ARG SERVING_IMAGE=tensorflow/serving:2.19.1
ARG MODEL_NAME=deepfm
# After FROM, the base image's ENV MODEL_NAME overrides an ARG of that name in some builders.
ARG SERVED_NAME=${MODEL_NAME}
FROM ${SERVING_IMAGE}

ARG VERSION
ARG SERVED_NAME
ARG EXPORT_DIR=models/${SERVED_NAME}
ENV MODEL_NAME=${SERVED_NAME}

# With a non-numeric VERSION, COPY could include the training state, which contains log rows.
RUN case "${VERSION}" in ""|*[!0-9]*) echo "error: pass --build-arg VERSION=<number>" >&2; exit 1;; esac
COPY --chown=65534:65534 docker/server /opt/serving
COPY --chown=65534:65534 ${EXPORT_DIR}/${VERSION} /models/${SERVED_NAME}/${VERSION}

USER 65534:65534
HEALTHCHECK --interval=5s --timeout=3s --start-period=2m CMD ["bash", "/opt/serving/healthcheck.sh"]
ENTRYPOINT ["bash", "/opt/serving/serve.sh"]

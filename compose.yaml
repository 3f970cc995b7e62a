# Serves models/deepfm on TensorFlow Serving. docs/reference/serving.md lists the variables.
services:
  serving:
    image: ${SERVING_IMAGE:-tensorflow/serving:2.19.1}
    entrypoint: [bash, /opt/serving/serve.sh]
    environment:
      MODEL_NAME: ${MODEL_NAME:-deepfm}
    # Loopback only: the server has no authentication, and any caller can reload its models.
    ports:
      - 127.0.0.1:${GRPC_PORT:-8500}:8500
      - 127.0.0.1:${REST_PORT:-8501}:8501
    volumes:
      - type: bind
        source: ${MODELS:-./models}
        target: /models
        read_only: true
        bind:
          create_host_path: false # Docker would create it as root, unwritable by training
      - ./docker/server:/opt/serving:ro
    user: ${SERVING_USER:-65534:65534}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: [CMD, bash, /opt/serving/healthcheck.sh]
      interval: 5s
      timeout: 3s
      start_period: 2m

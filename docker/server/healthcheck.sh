#!/bin/bash
# Exits with 0 if a version of the model is available. It uses /dev/tcp: the image has no curl.
set -eu

exec 3<>"/dev/tcp/127.0.0.1/${1:-8501}"
printf 'GET /v1/models/%s HTTP/1.0\r\n\r\n' "${MODEL_NAME:-deepfm}" >&3
grep -q '"AVAILABLE"' <&3

#!/bin/bash
# Starts TensorFlow Serving for Docker Compose, the serving image and Kubernetes.
# Arguments are additional server flags, and override the ones here.
set -eu
shopt -s extglob nullglob

model_name=${MODEL_NAME:-deepfm}
export_directory=${MODEL_BASE_PATH:-/models}/$model_name

# With no version, the server would wait indefinitely with its ports closed.
versions=("$export_directory"/+([0-9])/saved_model.p[b])
if ((${#versions[@]} == 0)); then
  echo "error: no model in $export_directory that user $(id -u) can read." \
    "Train one first: python -m pipeline.train_export" >&2
  exit 1
fi

latest_version=$(printf '%s\n' "$export_directory"/+([0-9]) | sed 's|.*/||' | sort -n | tail -n 1)
if [[ ! -r $export_directory/$latest_version/saved_model.pb ]]; then
  echo "warning: the server loads the highest version number, and" \
    "$export_directory/$latest_version contains no model. Move it out of $export_directory." >&2
fi

source "$(dirname "$0")/staging.sh"
model_flags=(--model_name="$model_name" --model_base_path="$export_directory")
# The generated model config would override a caller's flags that select the models.
if [[ " $*" != *" --model_"@(name|base_path|config_file)=* ]] && start_staging; then
  model_flags=(--model_config_file="$temp_directory/models.config"
    --model_config_file_poll_wait_seconds=1)
fi
exec 3> >(filter_polling_logs >&2)
log_filter_pid=$!

# oneDNN builds a new matmul primitive for each batch size, which costs more than it saves.
export TF_ENABLE_ONEDNN_OPTS=${TF_ENABLE_ONEDNN_OPTS:-0}

# Batching stays off because it rejects the rank signature. The parallelism flags run each request
# on the thread that received it, which lowers both latency and CPU use. Concurrent calls beyond
# grpc_max_threads are rejected, and its default is only four per core.
# A version that fails to load blocks newer ones while it is retried: by default, for five minutes.
tensorflow_model_server \
  --port=8500 \
  --rest_api_port=8501 \
  "${model_flags[@]}" \
  --enable_batching=false \
  --tensorflow_intra_op_parallelism=1 \
  --tensorflow_inter_op_parallelism=-1 \
  --grpc_max_threads=256 \
  --max_num_load_retries=2 \
  --load_retry_interval_micros=1000000 \
  --monitoring_config_file="$(dirname "$0")/monitoring.config" \
  "$@" 2>&3 &
server_pid=$!
exec 3>&-

# The server has no signal handlers, so as PID 1 it would ignore SIGTERM.
trap 'kill "$server_pid" || true; wait "$server_pid" || true; exit 0' TERM INT
trap 'wait "$log_filter_pid" || true; stop_staging' EXIT
while kill -0 "$server_pid" 2>/dev/null; do
  sleep 1 &
  wait $!
  sync_staged_versions || true
done
wait "$server_pid"

# Sourced by serve.sh. Serves the version in $export_directory/staged as $model_name-staged.
#
# TF Serving does not start while a model in its config has no version, and stops polling all
# models while the directory of one is missing. So the staged model is added to the config only
# once it has a version, and is read through a directory of symlinks that always exists.

temp_directory=

# Atomically writes the model config file. The arguments are pairs of a name and a base path.
write_model_config() {
  local entry='config { name: "%s" base_path: "%s" model_platform: "tensorflow" }\n' escaped
  escaped=("${@//\\/\\\\}")
  printf "model_config_list {\n%s\n}\n" "$(printf "$entry" "${escaped[@]//\"/\\\"}")" \
    >"$temp_directory/next" && mv "$temp_directory/next" "$temp_directory/models.config"
}

# Creates the symlink directory, and a model config with only the live model.
start_staging() {
  if ! temp_directory=$(mktemp -d 2>/dev/null); then
    echo "warning: ${TMPDIR:-/tmp} is not writable, so $model_name-staged is not served." >&2
    return 1
  fi
  mkdir "$temp_directory/staged" && write_model_config "$model_name" "$export_directory"
}

# Links each new staged version, and removes the links of versions that no longer exist.
sync_staged_versions() {
  local saved_model link
  [[ -n $temp_directory ]] || return 0
  for saved_model in "$export_directory"/staged/+([0-9])/saved_model.p[b]; do
    link=$temp_directory/staged/$(basename "${saved_model%/*}")
    if [[ -r $saved_model && ! -L $link ]]; then
      ln -s "${saved_model%/*}" "$link" && write_model_config \
        "$model_name" "$export_directory" "$model_name-staged" "$temp_directory/staged"
    fi
  done
  for link in "$temp_directory"/staged/*; do
    [[ -e $link ]] || rm "$link"
  done
}

stop_staging() {
  [[ -z $temp_directory ]] || rm -r "$temp_directory"
}

# Copies stdin to stdout without the lines that the server logs on every poll, once a second.
filter_polling_logs() {
  trap '' TERM INT # exit only at end of input, so that the server's final log lines get through
  grep --line-buffered --text -v -F -e "dding/updating models" -e "(Re-)adding model: " \
    -e "No versions of servable $model_name-staged "
}

# Run by the test hosts' launcher: evaluates one command for each line of input, and ends its output with a marker.
set +e
while IFS= read -r line; do
  eval "$line" </dev/null 2>&1
  printf '\n@@%s\n' "$?"
done

# For a wrapper that takes a shell script: runs its arguments.
"$@"

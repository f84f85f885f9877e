# Runs on each node. gpuwhy itself arrives on standard input, so no shared file system is needed.
echo started
trap 'rm -f "$file"' EXIT
trap 'exit 1' HUP INT TERM USR1
for folder in "${TMPDIR:-/tmp}" /tmp /var/tmp /dev/shm "$HOME"; do
    file=$(mktemp "$folder/gpuwhy.XXXXXX" 2> /dev/null) || continue
    chmod 700 "$file"
    # This fails on a file system that is mounted noexec.
    if [ -x "$file" ]; then
        cat > "$file" || exit
        # In the background, because a shell runs no trap while it waits for a foreground command.
        "$file" "$@" &
        wait $!
        exit
    fi
    rm -f "$file"
done
echo "no temporary folder can hold a program; install gpuwhy there, and use --node-gpuwhy" >&2
exit 126

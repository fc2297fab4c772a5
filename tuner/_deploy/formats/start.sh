command -v taskset >/dev/null || tune_fail "taskset is needed to pin the instances. Install util-linux."
TUNE_INSTANCES=$(($(printf '%s\n' "$tune_places" | wc -l))) TUNE_INSTANCE=0
export TUNE_INSTANCES TUNE_INSTANCE
if [ "$tune_ranks" = yes ]; then
    export MASTER_ADDR="${MASTER_ADDR:-127.0.0.1}" MASTER_PORT="${MASTER_PORT:-$((20000 + $$ % 10000))}"
    export WORLD_SIZE="$TUNE_INSTANCES" LOCAL_WORLD_SIZE="$TUNE_INSTANCES" GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}"
fi

tune_become() {
    [ "$tune_ranks" = no ] || export RANK="$TUNE_INSTANCE" LOCAL_RANK="$TUNE_INSTANCE"
    [ "$tune_place" != @ ] || exec $tune_session "$@"
    tune_node=${tune_place#*@}
    if [ -n "$tune_node" ]; then
        if numactl --membind="$tune_node" true 2>/dev/null; then
            set -- numactl --membind="$tune_node" -- "$@"
        else
            echo "warning: numactl is missing or denied: the CPUs are pinned, but memory is unbound." >&2
        fi
    fi
    exec $tune_session taskset -c "${tune_place%@*}" "$@"
}

if [ "$TUNE_INSTANCES" -eq 1 ]; then
    tune_place=$tune_places tune_session=
    tune_become "$@"
fi

# Each instance gets a process group of its own, and a keeper that kills the group once this launcher has gone, however
# that happened. The keeper's parent is then another process. Workers that left the group are known by their variables.
tune_launch=$$-$(date +%s%N)
export TUNE_LAUNCH="$tune_launch"
command -v setsid >/dev/null || tune_fail "setsid is needed to start several instances. Install util-linux."
tune_session=setsid
tune_keeper='
while read -r _ _ _ parent _ < /proc/$$/stat && [ "$parent" = "$1" ]; do
    kill -0 "$2" || kill -0 "-$2" || exit
    sleep 0.1
done
kill -KILL "-$2" $(grep -lsF "TUNE_LAUNCH=$3" /proc/[0-9]*/environ | cut -d/ -f3)'

# A shell starts background jobs deaf to SIGINT, so that is passed on as SIGTERM.
tune_pids= tune_code=0 tune_told=
trap 'tune_told=yes; kill -TERM $tune_pids 2>/dev/null' INT TERM
trap 'kill -HUP $tune_pids 2>/dev/null' HUP
trap 'kill -USR1 $tune_pids 2>/dev/null' USR1
trap 'kill -USR2 $tune_pids 2>/dev/null' USR2
for tune_place in $tune_places; do
    tune_become "$@" &
    tune_pid=$!
    LD_PRELOAD= TUNE_LAUNCH= setsid /bin/sh -c "$tune_keeper" keeper "$$" "$tune_pid" "$tune_launch" >/dev/null 2>&1 &
    tune_pids="$tune_pids $tune_pid"
    eval "tune_number_$tune_pid=$TUNE_INSTANCE"
    TUNE_INSTANCE=$((TUNE_INSTANCE + 1))
done

# POSIX has no way to wait for whichever job ends first. After a failure the rest get five seconds.
# After a request to stop, its sender decides how long they may take.
tune_grace=25
while [ -n "$tune_pids" ]; do
    LD_PRELOAD= sleep 0.2
    tune_alive= tune_before=$tune_code
    for tune_pid in $tune_pids; do
        if kill -0 "$tune_pid" 2>/dev/null; then
            tune_alive="$tune_alive $tune_pid"
        else
            wait "$tune_pid"
            tune_status=$?
            if [ "$tune_code" -eq 0 ] && [ "$tune_status" -ne 0 ] && [ -z "$tune_told" ]; then
                eval "tune_number=\$tune_number_$tune_pid"
                echo "warning: instance $tune_number of $TUNE_INSTANCES exited with code $tune_status, so the others are stopped." >&2
            fi
            [ "$tune_code" -ne 0 ] || tune_code=$tune_status
        fi
    done
    tune_pids=$tune_alive
    if [ "$tune_code" -ne 0 ] && [ -n "$tune_pids" ] && [ -z "$tune_told" ]; then
        [ "$tune_before" -ne 0 ] || kill -TERM $tune_pids 2>/dev/null
        [ "$((tune_grace -= 1))" -gt 0 ] || kill -KILL $tune_pids 2>/dev/null
    fi
done
exit "$tune_code"

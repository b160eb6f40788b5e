# `helm test`: the fleet's settings, in $1, load with the fleet's variables and files, and a sidecar
# can log an invalidation in the fleet's Redis. With a Redis proxy, the doctor examines Redis too.
pannier serve --check --config "$1" >/dev/null
echo "The settings are right."

socket=${PANNIER_ADDRESS#unix://}
printf '%s\n' "$TEST_SETTINGS" >"$socket.yaml"
if [ -n "$PANNIER_REDIS_PROXY_ADDRESS" ]; then
    pannier doctor --config "$socket.yaml"
fi
# If Redis is away, the test has failed, and its invalidation is not worth waiting for.
PANNIER__SHUTDOWN_GRACE=0 pannier serve --config "$socket.yaml" &
sidecar=$!
trap 'kill $sidecar; wait' EXIT
until [ -S "$socket" ]; do
    kill -0 $sidecar
    sleep 0.1
done
pannier invalidate --wait-for-fleet helm-test
echo "A sidecar starts, and its invalidations are confirmed."

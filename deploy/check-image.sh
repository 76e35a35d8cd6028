#!/usr/bin/env bash
# Builds the CPU target on a debootstrap base, without an engine or a registry, and serves a lookup
# from it: as its own user, with a read-only root, in a network of its own. Needs root,
# and Rust.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
buildah() { command buildah --storage-driver vfs --root "$work/root" --runroot "$work/run" "$@"; }

debootstrap --variant=minbase --include=ca-certificates bookworm "$work/base" >/dev/null
cp /etc/ssl/certs/ca-certificates.crt "$work/base/etc/ssl/certs/"  # Trust what this host trusts.
base=$(buildah from scratch)
buildah add -q "$base" "$work/base" / >/dev/null
buildah config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$base"
buildah commit -q --rm "$base" localhost/base >/dev/null

rust=$(buildah from scratch)  # This host's toolchain stands in for the Rust image.
buildah add -q "$rust" "$(rustc --print sysroot)" /usr/local/cargo >/dev/null
mkdir "$(buildah mount "$rust")/usr/local/rustup"
buildah commit -q --rm "$rust" localhost/rust >/dev/null

wheels=()
if [[ -d ${PIP_FIND_LINKS:-} ]]; then  # A folder of wheels stands in for PyTorch's index.
  wheels=(--volume "$PIP_FIND_LINKS:/wheels:ro" --build-arg PIP_FIND_LINKS=/wheels
    --build-arg PIP_EXTRA_INDEX_URL=)
fi
buildah bud --isolation chroot --format docker --target cpu --build-arg BASE=localhost/base \
  --build-arg RUST=localhost/rust "${wheels[@]}" -t localhost/embank .

config() { buildah inspect --type image --format "$1" localhost/embank; }
ROOT=$(buildah mount "$(buildah from localhost/embank)")
IMAGE_USER=$(config '{{.Docker.Config.User}}')
IMAGE_ENV=$(config '{{range .Docker.Config.Env}}{{.}} {{end}}')
SERVE=$(config '{{range .Docker.Config.Entrypoint}}{{.}} {{end}}{{range .Docker.Config.Cmd}}{{.}} {{end}}')
HEALTH=$(config '{{index .Docker.Config.Healthcheck.Test 3}}')
export ROOT IMAGE_USER IMAGE_ENV SERVE HEALTH

unshare --mount --net bash -euo pipefail <<'INSIDE'
ip link set lo up
mount --bind "$ROOT" "$ROOT"
mount -o remount,bind,ro "$ROOT"
for folder in tmp store; do mount -t tmpfs tmpfs "$ROOT/$folder"; done
mount -t proc proc "$ROOT/proc"
mount --rbind /dev "$ROOT/dev"
inside=(chroot --userspec "$IMAGE_USER:$IMAGE_USER" "$ROOT" env -i $IMAGE_ENV)

"${inside[@]}" python -c 'import numpy; numpy.save("/tmp/items.npy", [[0.0, 255.0], [7.0, 262.0]])'
"${inside[@]}" embank-server import /store /tmp/items.npy --format uint8
started=$SECONDS
"${inside[@]}" $SERVE --transport native &
server=$!
trap 'kill $server 2>/dev/null || true' EXIT
until "${inside[@]}" python -c "$HEALTH" 2>/dev/null; do
  kill -0 $server
  ((SECONDS - started < 120))
  sleep 0.5
done
echo "healthy after $((SECONDS - started)) s"
"${inside[@]}" python -c 'import embank
rows = embank.Client("127.0.0.1:50051").rows("items", [1]).tolist()
assert rows == [[7, 262]], rows'
kill $server
wait $server
echo "the image served a lookup and stopped cleanly"
INSIDE

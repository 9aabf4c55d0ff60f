#!/usr/bin/env bash
# build-image.sh ARCHIVE NAME: writes an image of Apache Cassandra, in the format of `docker save`, from this machine's
# Java and the jars of build.sh. Like the official image, it has `cassandra -f` and keeps data in /var/lib/cassandra.
set -euo pipefail
archive=$1 name=$2
rig=$(realpath "$(dirname "$0")")
java_home=$(dirname "$(dirname "$(realpath "$(command -v java)")")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root

mkdir -p "$root"/{usr/bin,opt/java,tmp}
tar --create --dereference --exclude src.zip --directory "$java_home" bin/java conf lib | tar --extract --directory "$root/opt/java"
cp -r "$rig/../../../../target/tools/cassandra/server" "$root/opt/jars"
cp "$rig"/{daemon.sh,logback.xml} "$root/opt"
cp /bin/{bash,mkdir} /usr/bin/{env,dirname} "$root/usr/bin"
cat >"$root/usr/bin/cassandra" <<'SH'
#!/usr/bin/env bash
[[ $1 == -f ]] || { echo "without -f, Cassandra goes to the background and its container ends" >&2; exit 1; }
exec /opt/daemon.sh /var/lib/cassandra "${@:2}"
SH
chmod +x "$root/usr/bin/cassandra"

# The native libraries inside the jars link to the last three.
libc=$(dirname "$(ldd /bin/bash | grep -o '/[^ ]*/libc\.so\.6')")
{
    ldd "$root"/usr/bin/{bash,mkdir} "$java_home"/{bin/java,lib/server/libjvm.so} | grep -oP '\s\K/(usr/)?lib(?!/jvm)\S*'
    printf '%s\n' "$libc"/{libdl.so.2,librt.so.1,libpthread.so.0}
} | sort -u | xargs cp --dereference --parents --target-directory "$root"

chmod -R a+rX "$root"
chmod 1777 "$root/tmp"
tar --create --file "$work/layer.tar" --directory "$root" .
cat >"$work/config.json" <<JSON
{"os": "linux", "architecture": "$(dpkg --print-architecture)",
 "config": {"Env": ["PATH=/usr/bin:/opt/java/bin", "CASSANDRA_JARS=/opt/jars"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum "$work/layer.tar" | cut -d' ' -f1)"]}}
JSON
echo "[{\"Config\": \"config.json\", \"Layers\": [\"layer.tar\"], \"RepoTags\": [\"$name\"]}]" >"$work/manifest.json"
tar --create --file "$archive" --directory "$work" manifest.json config.json layer.tar

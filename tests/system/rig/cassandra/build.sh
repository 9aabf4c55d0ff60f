#!/usr/bin/env bash
# Puts Apache Cassandra's jars, its cqlsh and the clients in target/tools/cassandra.
# With the argument `lint` it builds only the clients, and lints them.
# With `server` it installs only Cassandra's jars and Apache's Python driver.
set -euo pipefail
cd "$(dirname "$0")/../../../.."
source .ci/tools
rig=$PWD/tests/system/rig/cassandra out=$TOOLS/cassandra

command -v javac >/dev/null || from_debian openjdk-17-jdk-headless
command -v mvn >/dev/null || from_debian maven
mkdir -p "$out/node"

jars() {
    once "$out" mvn -q -B -f "$rig/$1/pom.xml" dependency:copy-dependencies \
        -DincludeScope=runtime -DoutputDirectory="$out/$1"
}

if [[ ${1:-} != lint ]]; then
    jars server
    from_pypi cassandra-driver cassandra-driver==3.30.1
fi
[[ ${1:-} != server ]] || exit 0

# Debian 12's are too old.
command -v go >/dev/null || from_conda_forge go-nocgo
command -v npm >/dev/null || from_conda_forge nodejs=22

jars java
# The driver's jars name annotations that it doesn't ship, hence the two exceptions.
javac -Xlint:all,-classfile,-path -Werror -cp "$out/java/*" -d "$out/java" "$rig"/java/*.java

cp "$rig"/node/{load.js,package.json,package-lock.json} "$out/node"
if ! cmp -s "$out"/node/{package-lock.json,installed.json}; then
    npm --prefix "$out/node" ci --silent --ignore-scripts --no-audit
    cp "$out"/node/{package-lock.json,installed.json}
fi

CGO_ENABLED=0 go -C "$rig/go" build -buildvcs=false -o "$out/gocql" .

if [[ ${1:-} == lint ]]; then
    npm --prefix "$out/node" run --silent lint
    CGO_ENABLED=0 go -C "$rig/go" vet .
    diff /dev/null <(gofmt -d "$rig/go")
    exit
fi

# Each of these installs a package named `cassandra`.
from_pypi scylla-driver-current scylla-driver==3.29.12
from_pypi apache-cqlsh cqlsh==6.2.2 cassandra-driver==3.30.1

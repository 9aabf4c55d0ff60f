#!/usr/bin/env bash
# Puts the Gateway API's CRDs in target/tools/gateway, at the version that go.mod names.
# With the argument `suite` it builds the conformance suite too, and its backends' image. With `lint` it lints it.
set -euo pipefail
cd "$(dirname "$0")/../../../.."
source .ci/tools
rig=$PWD/tests/system/rig/gateway out=$TOOLS/gateway

# Debian 12's is too old.
command -v go >/dev/null || from_conda_forge go-nocgo
export CGO_ENABLED=0 GOFLAGS=-buildvcs=false

module=$(go -C "$rig" mod download -json sigs.k8s.io/gateway-api | jq -r .Dir)
install -D -m644 -t "$out/crds" "$module"/config/crd/standard/*s.yaml
# This one is an admission policy.
rm "$out"/crds/*_vap_*.yaml

case ${1:-} in
suite)
    go -C "$rig" test -c -vet=off -o "$out/conformance" .
    go -C "$rig" build -ldflags=-s -o "$out/echo" sigs.k8s.io/gateway-api/conformance/echo-basic
    packaging/build-image "$out/echo.tar" "$out/echo" /echo '[]' localhost/echo:1
    ;;
lint)
    go -C "$rig" vet .
    diff /dev/null <(gofmt -d "$rig")
    ;;
esac

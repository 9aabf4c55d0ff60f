#!/usr/bin/env bash
# certificates.sh DIR DOMAIN: writes a cluster's ca.crt, server.{crt,key,pem} and client.{crt,key} to DIR,
# and ca.p12 and client.p12 for Java.
set -euo pipefail
cd "$1"
domain=$2

issue() { # NAME EXTENSION
    openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj "/CN=$1" -CA ca.crt -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext "$2" -keyout "$1.key" -out "$1.crt" 2>/dev/null
}
openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=ca -keyout ca.key -out ca.crt 2>/dev/null
# The pager dials localhost, and the benchmark's direct session the nodes.
issue server "subjectAltName=DNS:localhost,DNS:$domain,DNS:*.$domain,IP:198.18.1.1,IP:198.18.1.2,IP:198.18.1.3"
issue client extendedKeyUsage=clientAuth
cat server.key server.crt >server.pem
openssl pkcs12 -export -in client.crt -inkey client.key -out client.p12 -passout pass:not-a-secret
keytool -importcert -noprompt -file ca.crt -keystore ca.p12 -storepass not-a-secret 2>/dev/null

#!/usr/bin/env bash
# daemon.sh DATA_DIR JAVA_FLAG...: runs Apache Cassandra in little memory, with short waits, and logs to standard error.
# The jars come without Cassandra's own scripts, so this takes their place.
set -euo pipefail
here=$(dirname "$0") home=$1
jars=${CASSANDRA_JARS:-$here/../../../../target/tools/cassandra/server}
mkdir -p "$home/triggers"

flags=(-Xms384m -Xmx384m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Djdk.attach.allowAttachSelf=true
    "-javaagent:$(echo "$jars"/jamm-*.jar)" "-Dlogback.configurationFile=$here/logback.xml" -Dcassandra-foreground=yes
    "-Dcassandra.storagedir=$home" "-Dcassandra.triggers_dir=$home/triggers"
    -Dcassandra.skip_wait_for_gossip_to_settle=0 -Dcassandra.ring_delay_ms=3000 -Dcassandra.superuser_setup_delay_ms=0
    -Dcassandra.consistent.rangemovement=false)
for package in java.base/{java.io,java.nio,java.lang,java.lang.reflect,java.lang.module,java.util,java.util.concurrent} \
    java.base/{java.util.concurrent.atomic,java.net,java.math,sun.nio.ch,jdk.internal.{loader,ref,reflect,math,module,misc,util.jar}} \
    java.management.rmi/com.sun.jmx.remote.internal.rmi java.management/com.sun.jmx.remote.security \
    java.rmi/sun.rmi.{registry,server} java.sql/java.sql jdk.management/com.sun.management.internal; do
    flags+=(--add-opens "$package=ALL-UNNAMED")
done
exec java "${flags[@]}" "${@:2}" -cp "$jars/*" org.apache.cassandra.service.CassandraDaemon

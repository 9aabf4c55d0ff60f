# The settings of messina.service. Each flag in `man messina-run` has a key here, in camelCase.
# /usr/share/doc/messina/examples/messina.yaml shows more kinds of route.

# To apply a change to these without closing a connection, run /usr/libexec/messina/upgrade.
listen: ["[::]:9142"]        # where clients connect, over IPv4 and IPv6
admin: 127.0.0.1:9143        # health, metrics, and commands such as `messina routes`
# metadataListen: "[::]:9144"    # for drivers with a secure connect bundle; a cluster needs `metadata` too

# Routes and clusters take effect within a second of saving the file.
# `systemctl reload messina` fails if the file has a mistake.

# A route sends the clients that ask for one name to its backends.
# routes:
#   - host: cql.shop.example.com
#     backends: [192.0.2.11:9142, 192.0.2.12:9142]

# A cluster learns its nodes from the seeds, and routes each of them.
# The group `messina` must be able to read the files that it names.
# clusters:
#   - domain: cql.blog.example.com
#     seeds: [192.0.2.31:9142, 192.0.2.32:9142]
#     login: {ca: /etc/messina/ca.crt, username: messina, passwordFile: /etc/messina/password}

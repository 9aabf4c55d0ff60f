drainDelay: 5s
tenants: {a: {maxRate: 1}}
routes:
- host: "*.a.test"
  port: 1
  backends: [192.0.2.1:1, "[::1]:2", n:3]

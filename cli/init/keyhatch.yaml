# The operator's settings. Every key has a default, and paths are relative to this file.
# A variable such as KEYHATCH_PROXY__LISTEN overrides one key.

policy: policy.yaml  # a file, or a folder of them
state_dir: .keyhatch # keys, the CA and the database; keep it out of version control
# database: postgresql://keyhatch@db.corp.test/keyhatch # for replicas; by default SQLite
# allow_observe: true # lets a tool's `mode: observe` forward what no rule allows

proxy:
  listen: 127.0.0.1:8080
  # advertise: proxy.corp.test:8080 # the address that sandboxes use, if it differs
  # workers: 2
  # upstream_ca: [corp-root.pem] # trusted beside the public roots

broker:
  listen: 127.0.0.1:8081

# Without Vault, credentials can still come from the environment or from files.
# vault:
#   address: https://vault.corp.test:8200
#   auth: {method: approle, role_id: "...", secret_id_file: secret-id}

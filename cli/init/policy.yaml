# yaml-language-server: $schema=policy.schema.json
#
# What each tool of a sandbox may reach. Whatever no rule allows is refused, and a deny rule always wins.
#   keyhatch policy check    finds mistakes
#   keyhatch policy reach    shows all that this allows
#   keyhatch policy test     runs policy.cases.yaml
version: 1

# The proxy attaches these on the way out. The sandbox gets only a placeholder.
credentials:
  # tracker:
  #   from_env: TRACKER_TOKEN # or vault: {kv: secret/agents/tracker}, which names its own fields
  #   hosts: [api.tracker.test]
  #   inject: {header: Authorization, value: "Bearer {value}"}
  #   env: TRACKER_TOKEN

tools:
  reader:
    description: Reads one site
    limits: {requests: 60/min, upload: 1MB}
    allow:
      - host: docs.example.test
        methods: [GET]
      # - host: api.tracker.test
      #   methods: [GET]
      #   paths: ["/repos/acme/*/issues/**"]
      #   credential: tracker

  # A registry may keep its files on a second host, and a refusal names the one to add to `hosts`.
  # One at a private address also needs `networks: [10.0.0.0/8]`, or the like.
  installer:
    description: Installs packages
    limits: {upload: 10MB}
    use: # `keyhatch policy presets` lists them all
      # REGISTRIES
      # - {preset: git-fetch, hosts: [git.corp.test], with: {repository: "acme/*"}}

deny:
  # - host: "*.paste.test"

# A research agent. It reads the public web, and holds no credential.
# A URL can carry data out, so the upload budget, which counts URLs and headers, is what bounds a leak.
version: 1

tools:
  researcher:
    description: Reads any public page
    max_ttl: 30m
    secrets: block
    limits: {requests: [120/min, 500/task], concurrent: 8, upload: 250KB, download: 500MB}
    allow:
      - {name: web, host: "*", methods: [GET]}

deny:
  # The company's own sites may trust the proxy's address.
  - {name: company, host: [corp.test, "*.corp.test"]}
  - {name: request-bins, host: ["*.paste.test", "*.hooks.test"]}

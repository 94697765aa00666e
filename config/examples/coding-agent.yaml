# A coding agent. It clones one repository, installs packages, pushes one branch and opens a pull request.
# It cannot touch main, a tag or another repository, and cannot merge.
version: 1

credentials:
  github-git:
    vault: {kv: secret/agents/github-app}
    exchange:
      github_app: {repository: "{repo}", permissions: {contents: write}}
    hosts: [github.com]
    inject: {basic: {username: x-access-token, password: "{token}"}}
  github-api:
    vault: {kv: secret/agents/github-app}
    exchange:
      github_app: {repository: "{repo}", permissions: {contents: read, issues: read, pull_requests: write}}
    hosts: [api.github.com]
    inject: {header: Authorization, value: "Bearer {token}"}
    env: GH_TOKEN
  model:
    vault: {kv: secret/agents/anthropic}
    hosts: [api.anthropic.com]
    inject: {header: X-Api-Key, value: "{key}"}
    env: ANTHROPIC_API_KEY

tools:
  coder:
    description: Changes one repository, on one branch, by way of a pull request
    params: {repo: "acme/*", branch: "agent/*"}
    max_ttl: 2h
    max_refusals: 100
    limits: {requests: 600/min, upload: 200MB}
    use:
      - preset: git-fetch
        hosts: [github.com]
        credential: github-git
        with: {repository: "{repo}"}
      - preset: git-push
        hosts: [github.com]
        credential: github-git
        with: {repository: "{repo}", refs: ["refs/heads/{branch}"]}
      - {preset: github-read, credential: github-api, with: {repository: "{repo}"}}
      - {preset: anthropic, credential: model}
      - {preset: python-index, hosts: [packages.corp.test], networks: [10.20.0.0/16]}
    allow:
      - name: pull-request
        host: api.github.com
        methods: [POST]
        paths: ["/repos/{repo}/pulls"]
        body: {head: "{branch}", base: main}
        action: draft
        credential: github-api
        limits: {requests: 3/task}

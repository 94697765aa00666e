version: 1

tools:
  agent:
    description: Replace this with what your agent may reach
    allow:
      - host: docs.example.test
        methods: [GET]

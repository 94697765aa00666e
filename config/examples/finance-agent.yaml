# A finance agent. It looks up one customer's charges and refunds them. A refund of more than $50 waits for a person.
version: 1

credentials:
  payments:
    vault: {kv: secret/agents/payments}
    hosts: [api.payments.test]
    inject: {header: Authorization, value: "Bearer {key}"}
    env: PAYMENTS_API_KEY

tools:
  refunder:
    description: Refunds one customer's charges
    params: {customer: "cus_*"}
    max_ttl: 15m
    max_refusals: 10
    secrets: block
    limits: {requests: 30/min, upload: 100KB}
    allow:
      - name: charges
        host: api.payments.test
        methods: [GET]
        paths: [/v1/charges]
        query: {customer: "{customer}"}
        credential: payments
      - name: refund
        host: api.payments.test
        methods: [POST]
        paths: [/v1/refunds]
        body: {customer: "{customer}", currency: usd, amount: {min: 1}}
        action: payment
        approval: {unless: {body: {amount: {max: 5000}}}} # in cents
        credential: payments
        # Otherwise a large refund could pass as many small ones.
        limits: {requests: 3/task}
        shared_limits: {requests: 100/h}

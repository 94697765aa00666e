tool: refunder
params: {customer: cus_42}
cases:
  - name: lists its customer's charges
    request: GET https://api.payments.test/v1/charges?customer=cus_42&limit=10
    expect: allow
    credential: payments
  - {name: cannot list everyone's, request: "GET https://api.payments.test/v1/charges", expect: deny}
  - name: cannot name a second customer
    request: GET https://api.payments.test/v1/charges?customer=cus_42&customer=cus_43
    expect: deny

  - name: refunds $50
    request: &refund POST https://api.payments.test/v1/refunds
    body: customer=cus_42&currency=usd&amount=5000
    expect: allow
  - name: waits for a person at $50.01
    request: *refund
    json: {customer: cus_42, currency: usd, amount: 5001}
    expect: approval
    rule: refunder/refund
  - name: waits if a second amount is slipped in
    request: POST https://api.payments.test/v1/refunds?amount=900000
    body: customer=cus_42&currency=usd&amount=100
    expect: approval
  - name: cannot leave the amount out, which would refund it all
    request: *refund
    body: customer=cus_42&currency=usd
    expect: body_not_allowed
  - name: cannot refund in a dearer currency
    request: *refund
    body: customer=cus_42&currency=kwd&amount=5000
    expect: body_not_allowed
  - {name: cannot pay out, request: "POST https://api.payments.test/v1/payouts", expect: path_not_allowed}

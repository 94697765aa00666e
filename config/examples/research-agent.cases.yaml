tool: researcher
cases:
  - name: reads a page
    request: GET https://news.example.test/story?id=7
    expect: allow
    credential: none
  - {name: cannot post, request: "POST https://news.example.test/comments", expect: method_not_allowed}
  - name: cannot hide a body in a GET
    request: GET https://news.example.test/
    body: notes=confidential
    expect: body_not_allowed
  - {name: cannot open a WebSocket, request: "GET wss://news.example.test/live", expect: deny}
  - {name: cannot use plain HTTP, request: "GET http://news.example.test/", expect: host_not_allowed}
  - {name: cannot use another port, request: "GET https://news.example.test:8443/", expect: host_not_allowed}
  - {name: cannot read the wiki, request: "GET https://wiki.corp.test/", expect: denied, rule: deny/company}
  - {name: cannot call a request bin, request: "GET https://a1b2.hooks.test/?notes", expect: denied}

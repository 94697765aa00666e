# Every container but the sandbox reads this folder. Mount Vault's login into the broker alone.
proxy:
  listen: 0.0.0.0:8080
  advertise: proxy:8080
broker:
  listen: 0.0.0.0:8081
  url: http://broker:8081
  allow_plain_http: true  # `control` never leaves this machine

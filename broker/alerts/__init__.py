"""Alerts, derived from the record so that nothing else has to remember to raise one.

Each webhook has a cursor on the chain. One transaction moves it and puts what it passed over into the
`outbox`, so an alert is made once, whichever broker gets there first and whenever one dies. `notices` says
which records matter and how they are grouped, `forms` words them, and `delivery` signs, sends and retries.
"""

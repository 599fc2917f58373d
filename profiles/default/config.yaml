# These override a user's profile, so only what the workflow depends on is here.
rerun-incomplete: true
nolock: true # the workflow takes a lock of its own, which a killed run does not leave behind
scheduler: greedy
rerun-triggers: [mtime, software-env] # the results' own records say whether settings or files have changed

# A sidecar and two trainers, which share nothing but the volume of the sockets. From the repository's root:
#
#     docker compose -f docker/compose.yaml up --build

x-locked-down: &locked-down
  image: ${RINGFEED_IMAGE:-ringfeed}
  pull_policy: never
  network_mode: none
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# For a real trainer: your own image, with ringfeed installed, and your own command.
x-trainer: &trainer
  <<: *locked-down
  entrypoint: [python, /app/train.py]
  healthcheck:
    disable: true
  group_add: ["10001"]
  environment:
    RINGFEED_ADDRESS: /run/ringfeed
  volumes:
    - sockets:/run/ringfeed
    - ./example/train.py:/app/train.py:ro
  depends_on: [ringfeed]

services:
  ringfeed:
    <<: *locked-down
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      RINGFEED_GROUP: "10001"
    volumes:
      - sockets:/run/ringfeed
      - ./example:/etc/ringfeed:ro
    tmpfs: [/tmp] # A text source keeps its tokens here.
    mem_limit: 2g
    restart: on-failure

  trainer-a:
    <<: *trainer
    user: "2001:2001"
    command: ["64"]

  trainer-b:
    <<: *trainer
    user: "2002:2002"
    command: ["256"]

volumes:
  sockets:

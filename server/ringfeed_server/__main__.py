from ringfeed_server.cli import main

main()

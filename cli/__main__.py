from keyhatch.cli.main import main

main()

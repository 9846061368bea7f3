from rbln_cli.cli.main import main

main()

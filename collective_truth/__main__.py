from collective_truth.cli.app import main

main()

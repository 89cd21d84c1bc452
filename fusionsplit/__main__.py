from fusionsplit.cli import main

main()

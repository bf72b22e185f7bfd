from closecall.cli import main

main()

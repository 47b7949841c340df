from gpuallot.cli import main

main()

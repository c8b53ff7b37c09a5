from tokencut_rt.cli import main

main()

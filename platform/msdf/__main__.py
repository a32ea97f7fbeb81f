from msdf.cli import main

main()

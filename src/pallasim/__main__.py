from pallasim.cli import main

main()

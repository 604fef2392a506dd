from fas_monai.cli import main

main()

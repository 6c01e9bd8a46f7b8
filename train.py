"""python train.py experiment=NAME [key=value ...]"""

from diffusion.cli.train import main

if __name__ == "__main__":
    main()

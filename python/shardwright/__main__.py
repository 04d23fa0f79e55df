import sys

from shardwright._cli.main import main

sys.exit(main())

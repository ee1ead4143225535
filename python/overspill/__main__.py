import sys

from overspill._cli import main

sys.exit(main())

import sys

from aebgpu.cli import main

sys.exit(main())

"""All that runs beside a model in production. It needs nothing but torch and the chosen backend's library."""

import os

# On PYTHONPATH, it gives a program the start-up hook.
SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")

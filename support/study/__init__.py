"""What the sweep, the table and the plot in tools/ are made of.

A sweep reads its commands (commands.py), finds the runs that are still due (planning.py), and takes a copy of their
code (imports.py, snapshot.py). Each run is then a process (processes.py), on this machine (jobs.py) or on Dask
(cluster.py, worker.py, recordings.py).

The table and the plot group the runs (labels.py, variants.py), and say how sure a mean is (intervals.py).
The plot reads the event files by curves.py.
"""

from . import cluster as cluster
from . import commands as commands
from . import curves as curves
from . import intervals as intervals
from . import jobs as jobs
from . import planning as planning
from . import snapshot as snapshot
from . import spreadsheets as spreadsheets
from . import variants as variants

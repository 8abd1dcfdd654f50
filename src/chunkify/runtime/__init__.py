"""What a process runs with: its cores and memory, SLURM, threads, and the terminal."""

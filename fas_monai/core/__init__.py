"""What every package needs: errors, files, flags, processes, plots and PyTorch's switches."""

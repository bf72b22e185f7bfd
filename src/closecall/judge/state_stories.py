def tell_damage(traces, damaged):
    return f"{len(damaged)} tensors differ"

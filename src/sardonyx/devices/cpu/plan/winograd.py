def pays_off(*a):
    return False

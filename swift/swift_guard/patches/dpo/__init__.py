"""DPO and KTO"""

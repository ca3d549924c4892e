"""Where the time goes"""
